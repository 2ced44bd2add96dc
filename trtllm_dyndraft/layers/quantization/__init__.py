"""One `LinearMethod` for each quantised weight format."""
