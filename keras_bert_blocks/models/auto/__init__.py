"""`fit(epochs="auto")`: the plan, the start of the head, calibration and diagnosis."""
