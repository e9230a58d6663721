"""From the backends' offers to the cheapest covers of the graph. Knows no backend by name."""
