"""The life of a run on the launching side: claiming its folder, starting, observing, sweeping and exporting."""
