"""`kernelfarm dashboard`: a web server on loopback that shows a lab live, and a database's records.

It is an ordinary client of the tracker, with its user's credentials.

server.py    the routes, and listening
guard.py     who may ask: the secret in the URL, and the refusal of other sites
live.py      the lab's changes for each open page, and an admin's actions
records.py   the pages about a database
static/      the lab's page is drawn by these scripts, which need no build step
"""
