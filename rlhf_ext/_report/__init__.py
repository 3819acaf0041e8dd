"""The HTML report about runs. Importing it needs jinja2 and matplotlib."""

from rlhf_ext._report._page import write_report
