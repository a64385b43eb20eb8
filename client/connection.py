"""Opening a connection."""

from .backend import Meter
from .model import RemoteModel
from .transport import OracleBackend, open_channel


def connect(address: str, *, model: str = "", budget: int | None = None) -> RemoteModel:
    """Reach the model named `model`, or the only one, at HOST:PORT.

    `budget` is the caller's own cap on spending, in evaluations. Use the result in a `with` block, or `close` it.
    """
    meter, channel = Meter(budget), open_channel(address)
    try:
        return RemoteModel(OracleBackend(channel, address, model, meter))
    except BaseException:
        channel.close()
        raise
