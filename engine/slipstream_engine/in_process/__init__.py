"""The engine inside a trainer's process: on devices that it is given, with weights that change."""
