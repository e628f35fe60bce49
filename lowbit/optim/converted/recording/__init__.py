"""Runs any class's own `step` on proxy tensors, which note its aten operators in place of running them.

Each parameter has a tape. If the whole of it is elementwise, it becomes one kernel when the step ends. Any other
operator needs values, so it first replays that parameter's tape on FP32 copies. Only a few parameters have such copies
at a time. The class is called in every step and decides everything itself, so no recorded choice can go stale.
"""
