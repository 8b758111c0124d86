"""Says what the scores show: intervals, ranks, conclusions, costs and warnings."""
