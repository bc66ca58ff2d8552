"""The shift report: its content, and its HTML and Markdown forms."""
