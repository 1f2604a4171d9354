"""Baton's own log: one JSON object a line."""

import logging
from logging.handlers import WatchedFileHandler

from pythonjsonlogger.json import JsonFormatter

from baton_service.settings import FrontSettings


def configure_logs(settings: FrontSettings, **about: str) -> None:
    """`about` goes into each line. Every process appends to the one file, and follows it when it is rotated."""
    handler = WatchedFileHandler(settings.log_file) if settings.log_file else logging.StreamHandler()
    names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(JsonFormatter([*names, "message"], rename_fields=names, static_fields=about, timestamp="time"))
    for name in ("baton_service", "baton_fleet", "baton_client"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(settings.log_level.upper())
