"""`kernelfarm release`"""

from ...runtime.text import escaped
from ..lab_options import CredentialsFile, DeviceName, Reason, Tracker, connect_to_lab


def command(
    name: DeviceName, tracker: Tracker = None, credentials: CredentialsFile = None, reason: Reason = ""
) -> None:
    """End a device's lease now, even in the middle of a kernel. This needs an admin's credentials."""
    with connect_to_lab(tracker, credentials) as client:
        holder = client.release(name, reason=reason)
    print(f"Ended the lease of {escaped(holder)} on {name}.")
