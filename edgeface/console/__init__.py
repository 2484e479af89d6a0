"""The review console: a web application in which operators record verdicts on candidates."""
