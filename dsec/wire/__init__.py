"""The node's HTTP API, declared once for the SDK, the node and the OpenAPI description."""
