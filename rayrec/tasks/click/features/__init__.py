"""Turning the columns of impressions into the arrays of a click model."""
