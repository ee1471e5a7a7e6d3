"""Works out what the app may see and change, from the policy, the guard's own files and `--share`."""
