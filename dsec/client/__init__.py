"""The SDK. It is written once, as coroutines; `blocking` runs the same code with no event loop."""
