"""One HTML file for reviewing results, which needs no server and no network."""

from vlmbatch.review.report.page import ReportOptions, write_report

__all__ = ["ReportOptions", "write_report"]
