"""The arithmetic: one interface, and a back end for each way to run it. Internal."""
