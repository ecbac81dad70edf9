"""The base class for economies, the built-in ones and their data. Users reach them through ``models``."""
