"""From benchmark records to the tables and plots that reviewers read. Nothing here needs torch or a GPU."""
