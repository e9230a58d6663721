"""Which regions each GPU backend takes, and what it makes of them."""
