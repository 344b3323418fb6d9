"""`oploom quantize`: low-bit weights whose errors are compensated on calibration text."""
