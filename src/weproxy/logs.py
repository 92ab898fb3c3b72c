"""One line on standard error for each event, as logfmt or JSON."""

import logging

import structlog
from structlog import processors, stdlib


def configure_logs(form: str = "logfmt", level: str = "info") -> None:
    stamps: list[structlog.typing.Processor] = [
        processors.TimeStamper("iso", key="time"),
        stdlib.add_log_level,
        processors.CallsiteParameterAdder([processors.CallsiteParameter.PROCESS]),
    ]
    structlog.configure(
        [stdlib.filter_by_level, *stamps, stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=stdlib.LoggerFactory(),
    )
    renderer = (
        processors.JSONRenderer() if form == "json" else processors.LogfmtRenderer(key_order=["time", "level", "event"])
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        stdlib.ProcessorFormatter(
            processors=[stdlib.ProcessorFormatter.remove_processors_meta, processors.format_exc_info, renderer],
            foreign_pre_chain=stamps,
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("weproxy").setLevel(level.upper())
