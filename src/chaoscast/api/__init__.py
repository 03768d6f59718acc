"""The public classes: ESN, Model, State and Tracker."""
