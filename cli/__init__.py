"""The `kernelfarm` commands, a file each. All printing happens here."""
