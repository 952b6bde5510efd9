"""The fault rig: a ledger of what trainers were told, and a checker of sinks against it."""
