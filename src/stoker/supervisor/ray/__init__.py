"""The Ray executor, for ranks on several machines. Ray only places the ranks.

An agent in each rank's actor starts that rank's processes, and relays their messages and
heartbeats to the supervisor over authenticated TCP connections.
"""
