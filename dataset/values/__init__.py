"""Python values to Arrow and back, without loss and whatever the order in which they come."""
