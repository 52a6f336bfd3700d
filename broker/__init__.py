"""The broker: decides who makes what, and tells readers where it is."""
