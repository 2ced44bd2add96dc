"""`draft_len_schedule="auto"`: selects the step shape with the highest predicted goodput."""
