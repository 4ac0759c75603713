"""A surface as a triangulated irregular network (TIN), for CAD and machine control."""
