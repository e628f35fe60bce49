"""Loss and drift beside FP32."""
