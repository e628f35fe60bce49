"""Tells users where their memory goes."""
