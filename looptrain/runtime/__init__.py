"""The machine and the job: devices, processes, sharding, memory and stopping.

Takes the settings and the launcher's environment. Gives a device and the collectives between ranks.
"""
