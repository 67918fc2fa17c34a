"""`kernelfarm forget`"""

from ..lab_options import CredentialsFile, DeviceName, Reason, Tracker, connect_to_lab


def command(
    name: DeviceName, tracker: Tracker = None, credentials: CredentialsFile = None, reason: Reason = ""
) -> None:
    """Drop a device that is gone, so that nobody waits for it. This needs an admin's credentials."""
    with connect_to_lab(tracker, credentials) as client:
        client.forget(name, reason=reason)
    print(f"Forgot {name}.")
