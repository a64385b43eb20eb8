"""Make a hidden classifier certifiably robust, by queries alone."""
