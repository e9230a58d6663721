"""Sources and sinks for matrix products and pointwise convolutions."""
