"""Where rows come from: files of each format, and the program's memory."""
