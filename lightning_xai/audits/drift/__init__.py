"""Attribution drift."""
