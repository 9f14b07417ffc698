"""What every decision rests on: request, machine and engine together, and the plan so far."""
