"""`vllm-up plan`: the first attempt of a line and a forecast, with nothing started."""
