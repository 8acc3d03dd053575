"""Who may call, and the record of what they did."""
