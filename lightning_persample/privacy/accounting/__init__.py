"""What has been spent, and what that is as epsilon."""
