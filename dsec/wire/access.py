"""How a request says whose it is."""

TOKEN_PREFIX = "dsec_"
"""Starts every token that `dsec-sched token create` makes."""

PROJECT_HEADER = "Dsec-Project"
"""The project in which an administrator acts."""
