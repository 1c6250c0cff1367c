# Only history.jsonl, from which report.png is drawn.
{}
