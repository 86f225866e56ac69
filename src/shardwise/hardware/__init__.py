"""The devices that a run is planned for: shipped sheets, and what this machine has. It never imports torch."""
