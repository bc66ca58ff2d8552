"""The HTML report: one file, with its data, styles and scripts inside."""
