"""The methods of Dataset, a family to a module. They check arguments and add operations to the plan."""
