"""The machine and the job: devices, processes, sharding, memory, stopping and the run folder.

Takes the settings and the launcher's environment. Gives a device and the collectives between ranks.
"""
