# A process that outlives the command.
