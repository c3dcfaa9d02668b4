"""What lies behind the Gallery tab: the videos in the output folder, the search, the verdicts and the trash."""
