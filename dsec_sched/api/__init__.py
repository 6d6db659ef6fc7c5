"""The node's side of the endpoints in `dsec.wire`."""
