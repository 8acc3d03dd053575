"""The synchronous client. All but `primitives` is generated from `sandyard._async`."""
