"""The hand-written CUDA headers, installed as `evtc.templates`."""
