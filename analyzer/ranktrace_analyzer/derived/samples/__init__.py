"""Which samples were delivered where. `identity` decides when two deliveries are one sample."""
